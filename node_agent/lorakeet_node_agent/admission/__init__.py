"""Decides which requests run, wait or pause, and which adapter gets a slot. It does no I/O.

To run, a request needs a place in the batch, room in the device's KV, and its adapter in a slot.
A slot takes the adapter's own size out of the device's memory for adapters (`adapter_memory`).
The tenant that has had the fewest tokens lately goes next (`fair_order`). A tenant that is alone
may take everything. Otherwise each has an equal share of each resource, and one that is within its
share pauses the replies of one that is over it. Where shares cannot serve everyone, tenants take
time slices (`pausing`). A slot is drained for a request that has waited too long (`slot_draining`).
Within a tenant, a request with a lower `priority` goes first, and pauses its less urgent replies
(`priorities`). New revisions are tried in a slot, one at a time (`trials`).
Start reading at `Admission.advance` in `queue`.
"""
