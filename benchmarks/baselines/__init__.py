"""The implementations that jaxpg is measured against."""
