"""A sample for people to label: its design, its sheet, and the columns that record both in the table."""
