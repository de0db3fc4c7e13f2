"""What quantkit knows about models: one record for each family, and what follows from a config or a tensor's name."""
