"""What a run's logs and GPU samples add up to: the figures of `metrics`, and the page of `report`."""
