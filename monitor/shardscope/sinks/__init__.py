"""Where reports go. Each sink has a thread of its own, so a slow one holds up no earlier one."""
