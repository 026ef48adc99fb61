from pipeloom.simulator.plan.collectives import closing_steps

__all__ = ["closing_steps"]
