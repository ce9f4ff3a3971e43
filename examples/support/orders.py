"""The shop's order system, as an MCP server. Yours would be a service of its own, at a URL."""

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError

server = FastMCP("orders")

ORDERS = {
    7: {"item": "kettle", "total": 40, "status": "delivered"},
    8: {"item": "teapot", "total": 25, "status": "shipped"},
}


@server.tool
def find_order(number: int) -> dict:
    """Gives an order's item, total and status."""
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number]


@server.tool
def refund_order(number: int) -> str:
    """Pays an order's total back to the customer."""
    order = find_order(number)
    # After a crash this step may run again, so a second call must pay nothing.
    if order["status"] == "refunded":
        return f"Order {number} has been refunded before."
    order["status"] = "refunded"
    return f"Refunded {order['total']} for order {number}."


if __name__ == "__main__":
    server.run(show_banner=False, log_level="WARNING")
