"""One adapter for each suite. A suite is imported only once it is named, or its object met."""
