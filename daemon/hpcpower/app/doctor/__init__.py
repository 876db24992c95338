"""hpcpowerctl doctor: checks the chain from submission to measurement, and says how to mend it."""
