import os

# Before torch is imported. Its threads would spin as they wait, on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
