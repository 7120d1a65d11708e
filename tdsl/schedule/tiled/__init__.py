"""Plans for modeled devices, whose cores see memory only as tiles that pass through their L1."""
