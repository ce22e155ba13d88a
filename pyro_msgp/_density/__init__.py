"""Any Pyro model as a log density over one vector, and the way from that vector to whole draws."""
