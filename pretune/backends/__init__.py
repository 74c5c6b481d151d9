"""What no op owns: compile, load and launch; library handles; the steps of rewrites."""
