"""The verbs of the command line, for Python, grouped by what they have to import.

Options have the flags' names.
"""
