"""What the scheduled flow does around a fit, apart from Prefect."""
