"""Tables with the columns and the ranges of TPC-H, and three of its queries, for DuckDB."""

from pathlib import Path

import numpy as np
from duckdb import DuckDBPyConnection
from numpy.typing import NDArray

Q1 = """
select l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice), sum(l_extendedprice * (1 - l_discount)),
    sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)), avg(l_quantity), avg(l_extendedprice), avg(l_discount),
    count(*)
from lineitem where l_shipdate <= date '1998-09-02'
group by l_returnflag, l_linestatus order by l_returnflag, l_linestatus
"""
Q3 = """
select l_orderkey, sum(l_extendedprice * (1 - l_discount)) as revenue, o_orderdate - date '1970-01-01', o_shippriority
from customer, orders, lineitem
where c_mktsegment = 'BUILDING' and c_custkey = o_custkey and l_orderkey = o_orderkey
    and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
group by l_orderkey, o_orderdate, o_shippriority order by revenue desc, o_orderdate limit 10
"""
Q6 = """
select sum(l_extendedprice * l_discount) from lineitem
where l_shipdate >= date '1994-01-01' and l_shipdate < date '1995-01-01'
    and l_discount between 0.05 and 0.07 and l_quantity < 24
"""
CODES = {"A": 0, "N": 1, "R": 2, "F": 0, "O": 1}


def fill(database: DuckDBPyConnection, rows: int) -> None:
    """Makes customer, orders and lineitem, the last with so many rows."""
    orders, customers, money = rows // 4, rows // 40, "decimal(15, 2)"
    database.sql(f"""
        create or replace macro pick(i, seed, n) as (hash(i * 16 + seed) % n)::integer;
        create or replace table customer as select i + 1 as c_custkey,
            ['AUTOMOBILE', 'BUILDING', 'FURNITURE', 'HOUSEHOLD', 'MACHINERY'][1 + pick(i, 0, 5)] as c_mktsegment
        from range({customers}) t(i);
        create or replace table orders as select 4 * i + 1 as o_orderkey, 1 + pick(i, 1, {customers}) as o_custkey,
            date '1992-01-01' + pick(i, 2, 2406) as o_orderdate, 0 as o_shippriority from range({orders}) t(i);
        create or replace table lineitem as select i // 4 * 4 + 1 as l_orderkey,
            (1 + pick(i, 3, 50))::{money} as l_quantity,
            (l_quantity * (90000 + pick(i, 4, 110000)) * 0.01)::{money} as l_extendedprice,
            (pick(i, 5, 11) * 0.01)::{money} as l_discount, (pick(i, 6, 9) * 0.01)::{money} as l_tax,
            date '1992-01-02' + pick(i // 4, 2, 2406) + pick(i, 7, 121) as l_shipdate,
            if(l_shipdate > date '1995-06-02', 'N', ['A', 'R'][1 + pick(i, 8, 2)]) as l_returnflag,
            if(l_shipdate > date '1995-06-17', 'O', 'F') as l_linestatus from range({rows}) t(i);
    """)


def export(database: DuckDBPyConnection, folder: Path) -> None:
    for name in ("customer", "orders", "lineitem"):
        database.sql(f"copy {name} to '{folder / name}.parquet'")


def columns(database: DuckDBPyConnection, query: str) -> list[NDArray[np.float64]]:
    """A query's columns as numbers, with flags as their codes. A single cell has no axis."""
    rows = [
        [CODES[cell] if isinstance(cell, str) else float(cell) for cell in row]
        for row in database.sql(query).fetchall()
    ]
    return [np.array(rows[0][0])] if len(rows[0]) == 1 else list(np.array(rows).T)
