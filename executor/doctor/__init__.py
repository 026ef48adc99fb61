"""`pipeloom doctor`: checks that a machine or an allocation can run plans, and says what to fix."""
