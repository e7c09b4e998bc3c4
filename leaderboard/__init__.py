"""Publishes and guards the numbers: entries, tables, the site and the regression gate."""
