"""The TOML config: its keys, their defaults, and the checks that need no model."""

from softaudit.config.job import Device, Output
from softaudit.config.loading import load_config, parse_config, read_config, validate_config
from softaudit.config.report import Alerts
from softaudit.config.root import Config
from softaudit.config.rules import Counterfactual, Decision, Explain, FeatureRule, Reason
from softaudit.config.section import Label, Name, Section

__all__ = [
    "Alerts",
    "Config",
    "Counterfactual",
    "Decision",
    "Device",
    "Explain",
    "FeatureRule",
    "Label",
    "Name",
    "Output",
    "Reason",
    "Section",
    "load_config",
    "parse_config",
    "read_config",
    "validate_config",
]
