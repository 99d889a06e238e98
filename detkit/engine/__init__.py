"""Training. To follow a run, read setup.py, run.py, trainer.py and train_step.py, in that order."""
