"""What the executor adds to autograd: deferred weight gradients, and where they accumulate."""
