"""Runs a plan on a Ray cluster whose nodes share storage.

No worker writes a staged file. Each attempt at a parcel writes files of its own, and the driver takes in the attempt
that Ray returns. So a worker that was given up for dead, and still runs, can harm nothing.
"""
