"""Pipeline parallelism: a schedule is data, which one small executor runs."""
