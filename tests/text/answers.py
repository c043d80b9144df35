"""Answers in an LLM's style, each with the plain text that a person would read aloud."""

ANSWERS = [
    ("Done! ✅✅✅\n\nYour table is booked for Friday.", "Done! Your table is booked for Friday."),
    (
        "<think>They want the weather. Keep it short.</think>\n\nIt will be **sunny** all day.",
        "It will be sunny all day.",
    ),
    (
        "## What to pack\n\n- A warm coat\n- Strong boots\n- A good map",
        "What to pack. A warm coat. Strong boots. A good map.",
    ),
    (
        "You can read [the full report](https://example.com/reports/2024?id=7) this evening.",
        "You can read the full report this evening.",
    ),
    (
        "| City | Weather |\n|---|---|\n| London | rain |\n| Paris | sun |",
        "City, Weather. London, rain. Paris, sun.",
    ),
    (
        "> The best time to plant a tree was long ago.\n\nThe next best time is *now*.",
        "The best time to plant a tree was long ago. The next best time is now.",
    ),
    ("Press `enter` and then type `yes` to go on.", "Press enter and then type yes to go on."),
    (
        "That was the first part.\n\n* * * * *\n\nThe second part begins at the river.",
        "That was the first part. The second part begins at the river.",
    ),
    (
        "Great question! 🤔 The answer is ***simple***: drink more water 💧.",
        "Great question! The answer is simple: drink more water.",
    ),
    (
        "**Summary**\nThe meeting was short, and everyone agreed.",
        "Summary. The meeting was short, and everyone agreed.",
    ),
    (
        "- [x] Call the doctor\n- [ ] Pay the rent\n- [ ] Water the garden",
        "Call the doctor. Pay the rent. Water the garden.",
    ),
    (
        'Take a deep breath. <break time="1s"/> Now let it out slowly.',
        "Take a deep breath. Now let it out slowly.",
    ),
    (
        '<speak>Please <emphasis level="strong">do not</emphasis> open the door.</speak>',
        "Please do not open the door.",
    ),
    (
        "### Good news 🎉\n\nYour order has left the store, and will arrive tomorrow.",
        "Good news. Your order has left the store, and will arrive tomorrow.",
    ),
    (
        "* **Speed:** it is very fast\n* **Price:** it costs very little",
        "Speed: it is very fast. Price: it costs very little.",
    ),
    (
        "\ufeffThe\xa0morning train is al\xadways \x1b[1mlate\x1b[0m in win\u200bter.",
        "The morning train is always late in winter.",
    ),
    (
        "Here is the message:\n\n```text\nThe file could not be found\n```",
        "Here is the message: The file could not be found.",
    ),
    (
        "![A small white house](images/house_01.png) stands at the end of the road.[^1]",
        "A small white house stands at the end of the road.",
    ),
    (
        "⚠️ **Warning:** the floor is wet.\n\n---\n\n👉 Please use the _other_ door.",
        "Warning: the floor is wet. Please use the other door.",
    ),
    (
        "<thinking>\nThey seem sad.\n</thinking>\nI am sorry to hear that 😔. How can I help you?",
        "I am sorry to hear that. How can I help you?",
    ),
]
