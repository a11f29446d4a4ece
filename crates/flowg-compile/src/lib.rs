//! The flowg compiler: graph passes, fusion, plans and kernel templates.
