"""Run code on many ranks and compare it with one."""
