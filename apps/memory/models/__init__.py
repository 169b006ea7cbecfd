from apps.memory.models.annotations import Annotation, waiting_for
from apps.memory.models.evidence import Evidence, StoredSituation
from apps.memory.models.graph import Direction, Transition
from apps.memory.models.review import Event, State, audience
from apps.memory.models.revisions import Origin, Revision
from apps.memory.models.strategies import Strategy

__all__ = [
    "Annotation",
    "Direction",
    "Event",
    "Evidence",
    "Origin",
    "Revision",
    "State",
    "StoredSituation",
    "Strategy",
    "Transition",
    "audience",
    "waiting_for",
]
