"""Calibration on text: GPTQ, SmoothQuant, static scales and imatrix. Only `corpus` and `report` avoid torch."""
