"""`sharded-tbe plan`: place a job's tables, and write the plan with its report."""

from rich.console import Console

from planners import print_plan
from sharded_tbe.jobs import output
from sharded_tbe.jobs.config.job import Job
from sharded_tbe.jobs.planning.job import job_hardware, job_profile, make_job_plan
from sharded_tbe.jobs.planning.pins import table_constraints


def plan_command(job: Job) -> None:
    """Print the job's plan, and write it into `output_dir` with its report and profile."""
    # This imports matplotlib, which takes a while and which training does not need.
    from planners.report import write_report

    config, folder, console = job.planner, job.output_dir, Console()
    names = _files_to_write(job)
    output.check_replaceable(folder, *names)
    device = config.device or (None if job.device == "auto" else job.device)
    hardware = job_hardware(
        job, ranks=config.ranks, ranks_per_host=config.ranks_per_host, device=device
    )
    constraints = table_constraints(job, hardware.ranks, follow_saved_plan=True)
    with console.status("Planning"):
        profile = job_profile(job)
        plan = make_job_plan(job, hardware, profile, constraints)
    print_plan(plan, console)
    if output.PLAN in names:
        plan.save(folder / output.PLAN)
    with console.status("Planning other budgets for the report"):
        constraints = table_constraints(job, hardware.ranks, follow_saved_plan=False)
        write_report(plan, folder / output.PLAN_PAGE, profile=profile, constraints=constraints)
    if profile and output.PROFILE in names:
        profile.save(folder / output.PROFILE)
    written = ", ".join(str(folder / name) for name in names)
    console.print(f"Wrote {written}", markup=False, emoji=False, highlight=False, soft_wrap=True)


def _files_to_write(job: Job) -> list[str]:
    """The plan, its page and the profile, but for those that the job reads."""
    config, own_plan = job.planner, job.output_dir / output.PLAN
    # A plan that the job follows may hold the user's edits.
    is_followed = config.plan and own_plan.exists() and own_plan.samefile(config.plan)
    names = [output.PLAN_PAGE] if is_followed else [output.PLAN, output.PLAN_PAGE]
    if config.sample_batches and not config.profile:
        names.append(output.PROFILE)
    return names
