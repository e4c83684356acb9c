"""A study on disk: its files, the record of what each was made from, and the formats of earlier releases."""
