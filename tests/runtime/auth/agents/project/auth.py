"""A token is a user's name, their team and their permissions, with slashes between them."""

from langgraph_sdk import Auth

auth = Auth()


@auth.authenticate
def authenticate(authorization, body):
    if "Bearer bug" in str(authorization):
        raise ValueError(f"the directory is down, so {authorization} is unknown")
    if "/" not in (authorization or ""):
        raise Auth.exceptions.HTTPException(401, "Who is it?", {"WWW-Authenticate": "Key"})
    assert body["jsonrpc"] == "2.0"
    name, team, *permissions = authorization.removeprefix("Bearer ").split("/")
    return {"identity": name, "permissions": permissions, "team": team, "key": "pr1v4te"}


@auth.on
async def deny(ctx, value):
    return False


@auth.on.threads.create
async def stamp(ctx, value):
    value["metadata"] |= {"owner": ctx.user.identity, "team": ctx.user.team}


@auth.on.threads.create_run
async def run(ctx, value):
    assert "write" in ctx.permissions, "Read only"
    return {"team": ctx.user["team"]}


@auth.on.threads.read
@auth.on.threads.search
@auth.on.threads.delete
async def read(ctx, value):
    return {"team": {"$eq": ctx.user.team}}


@auth.on.store
async def own_shelf(ctx, value):
    value["namespace"] = (ctx.user.identity, *(value["namespace"] or ()))


@auth.on.store.delete
async def keep(ctx, value):
    raise Auth.exceptions.HTTPException(403, "Nothing is forgotten")
