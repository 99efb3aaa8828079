"""Steps in where a script would lose its work without a sign. The probe, by contrast, only watches."""
