"""Run a plan on a Ray cluster whose nodes share storage.

No worker writes a staged file. Each attempt at a task batch writes its own files, and the driver commits the attempt
that Ray returns. So a worker that Ray has declared dead, but that still runs, cannot corrupt the output.
"""
