"""What runs only after a failure: shrinking, localization, diagnosis and pass bisection."""
