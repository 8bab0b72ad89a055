"""Sources of true derivatives: finite differences, a surrogate and a reference."""
