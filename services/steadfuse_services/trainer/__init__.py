"""The service that schedules retraining jobs and keeps the model registry."""
