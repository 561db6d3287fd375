"""Requests of four kinds for speculation.py. A model wrote them, and none was dropped."""

CODE = [
    """Rename the variable `res` to `totals`. Reply with the whole function.

```python
def totals_by_customer(orders, minimum=0):
    res = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        amount = sum(line.price * line.quantity for line in order.lines)
        res[order.customer] = res.get(order.customer, 0) + amount
    return {name: amount for name, amount in res.items() if amount >= minimum}
```""",
    """Change this JavaScript to use `const` and `let` in place of `var`. Reply with the code.

```js
function renderList(container, items) {
  var list = document.createElement("ul");
  for (var i = 0; i < items.length; i++) {
    var entry = document.createElement("li");
    entry.textContent = items[i].title + " (" + items[i].count + ")";
    list.appendChild(entry);
  }
  container.replaceChildren(list);
}
```""",
    """Add type hints to this class. Reply with the code.

```python
class Account:
    def __init__(self, owner, balance=0.0):
        self.owner = owner
        self.balance = balance

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError(f"{self.owner} has only {self.balance:.2f}")
        self.balance -= amount
        return self.balance
```""",
]

PROSE = [
    "Correct the spelling in this text, and change nothing else.\n\n"
    "The libary will be closed on Monday while the heating is repared. Books that are due on that "
    "day may be returned on Tuesday without a fine. The reading group, which usualy meets in the "
    "upstairs room, will gather in the cafe across the street. We apologise for the trouble, and "
    "hope to welcome you back to a warmer bilding later in the week.",
    "Rewrite this message with the meeting on Friday at 3 pm. Keep the rest as it is.\n\n"
    "Dear colleagues, our quarterly planning meeting will take place on Wednesday at 10 am in the "
    "large conference room. Please bring your draft budgets and a short list of the projects that "
    "you expect to finish before the summer. If you cannot attend on Wednesday, send your notes "
    "to Priya by the evening before. Kind regards, Tomas",
    "Put this paragraph into the past tense.\n\n"
    "Every morning the ferry leaves the harbour at six and crosses to the island in about forty "
    "minutes. The captain checks the weather, counts the crates of milk and bread, and waves to "
    "the fishermen on the pier. Most of the passengers are teachers and nurses who work on the "
    "island, and they drink their coffee in silence while the sun rises over the water.",
]

JSON = [
    "Extract each person as JSON, with the keys name, role, city and email.\n\n"
    "Amara Okafor is our head of logistics in Rotterdam, and her address is a.okafor@example.com. "
    "For invoices, write to the senior accountant Henrik Lindqvist in Gothenburg, at "
    "henrik.l@example.com. Sofia Marchetti (s.marchetti@example.com) has joined the Turin office "
    "as a quality engineer.",
    "Turn this order into a JSON list of objects with the keys product, quantity and price.\n\n"
    "Please send 12 stainless steel hinges at 3.40 each, 4 tins of clear matt varnish at 18.95, "
    "200 countersunk brass screws at 0.08, and 2 rolls of fine sanding cloth at 11.50.",
    "Extract each event as JSON, with the keys title, date, place and description.\n\n"
    "The Spring Seed Exchange is on 14 March at the Old Corn Hall: bring spare seeds and take home "
    "something new. On 2 April the Riverside Repair Cafe comes to St Anne's School, where "
    "volunteers mend bicycles, lamps and clothes for free.",
]

CHAT = [
    "Why is the sea salty, while most lakes are not?",
    "I have a job interview tomorrow and I am nervous. What should I do this evening?",
    "Tell me a short story about a lighthouse keeper who finds a message in a bottle.",
    "What are the arguments for and against a four-day working week?",
]

PROMPTS = {"code": CODE, "prose": PROSE, "json": JSON, "chat": CHAT}
