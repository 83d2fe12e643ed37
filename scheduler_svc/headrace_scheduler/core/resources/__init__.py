"""The resources that a replica has."""

from typing import TYPE_CHECKING

from headrace_protocol.replica.plan import Capacity
from headrace_scheduler.core.draft_pacer import DraftPacer
from headrace_scheduler.core.policy import Policy
from headrace_scheduler.core.resource import Resource
from headrace_scheduler.core.resources.adapters import Adapters
from headrace_scheduler.core.resources.cross_kv import CrossKv
from headrace_scheduler.core.resources.drafts import Drafts
from headrace_scheduler.core.resources.mrope import Mrope
from headrace_scheduler.core.resources.prompt_tables import PromptTables
from headrace_scheduler.core.resources.single_tokens import SingleTokens
from headrace_scheduler.core.resources.transfers import TransferNews

if TYPE_CHECKING:
    from headrace_scheduler.core.batch import Batch


def all_resources(capacity: Capacity, policy: Policy, batch: "Batch") -> list[Resource]:
    resources = [
        TransferNews(batch.offers, batch.pulls),
        Adapters(capacity),
        PromptTables(),
        Mrope(),
    ]
    if capacity.draft_counts:
        pacer = DraftPacer(capacity, policy.adaptive_drafts)
        resources.append(Drafts(pacer, batch.decodes, batch.in_generation))
    else:  # a drafter tells chunks from decodes
        resources.append(SingleTokens(capacity))
    if capacity.cross_pages:
        resources.append(CrossKv(capacity, policy.prefix_reuse))
    return resources
