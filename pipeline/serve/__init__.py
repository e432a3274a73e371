"""Scorers behind Ray Serve: for a trainer on the same Ray, and over HTTP for any other."""

from forwhom.pipeline.serve.client import RewardClient
from forwhom.pipeline.serve.items import Item, Scored
from forwhom.pipeline.serve.needs import Need
from forwhom.pipeline.serve.service import reward_service, service_needs

__all__ = ["Item", "Need", "RewardClient", "Scored", "reward_service", "service_needs"]
