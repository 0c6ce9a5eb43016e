"""What the constraints need to turn Python types into schemas, and tables into a grammar."""
