"""The front end that back ends share: a traced function of one sample, and its operations."""
