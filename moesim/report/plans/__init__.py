"""What `moesim plan` prints, draws and saves, for each kind of plan."""
