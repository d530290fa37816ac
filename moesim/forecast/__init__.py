"""Forecasts of routing, fitted after the fact for any MoE. They need no torch."""

from moesim.forecast.posterior import Posterior, log_variances
from moesim.forecast.signals import add_forecasts, can_forecast
from moesim.forecast.spans import Activations
from moesim.forecast.split import calibration_requests, choose_profile, signal_pieces, signal_tokens

__all__ = [
    "Activations",
    "Posterior",
    "add_forecasts",
    "calibration_requests",
    "can_forecast",
    "choose_profile",
    "log_variances",
    "signal_pieces",
    "signal_tokens",
]
