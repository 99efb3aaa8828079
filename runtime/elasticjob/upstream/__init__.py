"""Every private name and every patch of another library, in one file for each library."""
