"""What downstream jobs take from a run besides predictions: top lists, new rows and factors."""
