"""As-of joins of related tables: each row of the main table reads only what was available at its own time.

The main table holds the target. A related table is either a lookup, with one row per key, or a dated table, whose rows
are aggregated over trailing windows. `join.py` plans the joins for training, `table.py` stores the rows and computes
the joined columns, and `availability.py` decides when a row may be read.
"""
