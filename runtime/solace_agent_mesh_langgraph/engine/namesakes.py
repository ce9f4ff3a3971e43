"""Keeps the graph from taking a user whom the mesh only names for one who signs in over HTTP.

A graph knows a user of the project's `auth` by the bare identity, and keeps memories under it.
"""

from dataclasses import replace

from ..storage.contract import TaskStorage
from ..tasks import Request, Route
from ..user_ids import AUTH_PREFIX, MESH_PREFIX


async def with_graph_user(storage: TaskStorage, request: Request) -> Request:
    """Settles the `graph_user` that the transport has proposed for a new user.

    A user with earlier tasks keeps their id, and so their memories, unless a namesake signs in.
    """
    if "graph_user" not in request.route:
        return request
    user_id, known_as = request.user_id, request.graph_user_id
    namesakes, _ = await storage.tasks("http", AUTH_PREFIX + user_id, limit=1)
    earlier, _ = await storage.tasks(request.origin, user_id, state="completed", limit=1)
    if namesakes:
        known_as = MESH_PREFIX + user_id
    elif earlier:
        known_as = earlier[0].request.graph_user_id
    return replace(request, route=request.route | Route(graph_user=known_as))
