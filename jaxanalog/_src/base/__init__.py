"""What every room needs: checks, configs, random numbers, files and tables."""
