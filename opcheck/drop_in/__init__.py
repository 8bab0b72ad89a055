"""`opcheck.check_grads`, which replaces `jax.test_util.check_grads`."""
