"""The loop on a simulated GPU, which shows what the host costs on a machine that has none."""
