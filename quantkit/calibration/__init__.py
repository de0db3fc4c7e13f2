"""Calibration: GPTQ, SmoothQuant, static scales and imatrix. Only `corpus`, `records` and `report` avoid torch."""
