"""The public import path of a job's planning."""

from planners import print_plan
from sharded_tbe.jobs.commands.plan import plan_command
from sharded_tbe.jobs.planning.job import plan_job

__all__ = ["plan_command", "plan_job", "print_plan"]
