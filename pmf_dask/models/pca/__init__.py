"""Principal components: of samples in one mode, over features in the other."""
