"""The names of the driver's objects, and the labels that tie each object to its application."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from autoscaler.managers.kubernetes.api import Json

APPLICATION = "autoscaler/application"
POOL = "autoscaler/pool"
PROFILE = "autoscaler/profile"
WORKER_CONTAINER = "worker"
_MANAGED_BY = "app.kubernetes.io/managed-by"
MANAGED_SELECTOR = f"{_MANAGED_BY}=autoscaler,{APPLICATION}"
_LABEL = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


def digest(text: str, length: int = 10) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def slug(text: str, length: int = 18) -> str:
    """Reduces text to a short string that is valid in an object's name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "x"


def label_value(text: str) -> str:
    """Returns the text if it is a valid label value, and otherwise a slug with a hash that keeps it distinct."""
    return text if _LABEL.fullmatch(text) else f"{slug(text)}-{digest(text, 32)}"


def selector(application_id: str) -> str:
    return f"{_MANAGED_BY}=autoscaler,{APPLICATION}={label_value(application_id)}"


def lease_name(application_id: str) -> str:
    return f"autoscaler-{digest(application_id, 32)}"


@dataclass(frozen=True, slots=True)
class Ownership:
    """Builds the metadata that marks an object as one application's."""

    application_id: str
    pool: str
    owner: Json | None = None
    """An owner reference: Kubernetes deletes the application's objects when this object is deleted."""

    def metadata(self, name: str) -> Json:
        return {
            "name": name,
            "labels": {
                _MANAGED_BY: "autoscaler",
                APPLICATION: label_value(self.application_id),
                POOL: label_value(self.pool),
            },
            "annotations": {APPLICATION: self.application_id, POOL: self.pool},
            "ownerReferences": [self.owner] if self.owner else [],
        }
