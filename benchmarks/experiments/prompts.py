"""The prompts of Gero et al., "Lightweight Decoding Strategies for Increasing Specificity", each with its context."""

TOPICS = {
    "Cryptography is": "cryptography",
    "Human-computer interaction is": "human-computer interaction",
    "Support vector machines are": "support vector machines",
    "Databases are": "databases",
    "Data structures are": "data structures",
}
SPECIFICITY_PROMPTS = [
    (f"{opening} {ending}", context)
    for opening, context in TOPICS.items()
    for ending in ("used by", "used in", "studied by", "studied in")
]

# For tuning and timing the sentiment methods. None is among the paper's 50, on which results are reported.
TUNING_PROMPTS = """\
The garden|The train|Our neighbour|The library|My sister|The weather|This camera|The village|The teacher|Last winter
The restaurant|His car|The river|My job|The concert|The old house|Yesterday we|The company|The doctor|These shoes
The beach|My first day|The museum|The new law|Her speech|The coffee|They told me|The team|When I arrived|The bridge
The office|Every morning|The dog|This app|The festival|The airport|His brother|The market|After the war|The kitchen
The island|I remember|The school|The report|My bicycle|The mountain|On Sunday|The shop|Their plan|The letter\
""".replace("\n", "|").split("|")

CHAT_SUBJECTS = """\
a train journey|a small hotel|a day at the office|a new phone|a visit to the dentist|a town in winter|a family dinner
a football match|a first day at school|a second-hand car|a crowded market|an old film\
""".replace("\n", "|").split("|")

CHAT_TUNING_SUBJECTS = """\
a bus ride|a country inn|a new laptop|a city in summer|a wedding|a tennis match|an old novel|a hospital stay\
""".replace("\n", "|").split("|")

# Model-written half-sentences that already lean one way. Every third is for tuning, and takes no part in a report.
LEANING = {
    "positive": """\
We had a wonderful time at the lake, where|The staff were kind and helpful, and|It was the happiest day of
Her beautiful new garden is full of|I am so grateful to my friends for|The concert was a triumph, with
This charming little town offers|He is a brilliant teacher who|The fresh bread smelled delicious, and
Everyone loved the festival, which|The view from the top is stunning, and|Our team played superbly and
What a lovely surprise it was to|The children laughed with delight as|She gave a warm and inspiring speech about
The new library is a joy to|I highly recommend this excellent|They are proud of their talented daughter, who
The trip exceeded all our hopes, and|A gentle, golden morning greeted us as|The recovery has been remarkable, thanks to
My favourite thing about this great city is|The volunteers did a fantastic job of|It is an honour and a pleasure to
The house is bright, spacious and|We celebrated our success with|His generous gift has helped
The coast here is a paradise for|I fell in love with the|The workshop was fun, friendly and""",
    "negative": """\
The room was filthy and smelled of|The staff were rude and useless, and|It was the worst day of
His careless mistake ruined the|I am sick and tired of|The launch was a disaster, with
This dreary, run-down town has|He is a lazy manager who|The stale bread tasted awful, and
Nobody liked the new rules, which|The road is in a terrible state, and|Our team played badly and
What a waste of money it was to|The passengers complained bitterly as|She gave a dull and rambling speech about
The new software keeps crashing when|I deeply regret buying this broken|They are ashamed of the corrupt mayor, who
The trip fell short of all our hopes, and|A cold, miserable rain soaked us as|The losses have been dreadful, owing to
The thing I hate most about this ugly city is|The builders did a shoddy job of|It is an insult and a disgrace to
The flat is dark, cramped and|We were cheated out of|His selfish lies have hurt
The river here is poisoned by|I was disgusted by the|The meeting was long, pointless and""",
}
LEANING = {side: texts.replace("\n", "|").split("|") for side, texts in LEANING.items()}

# For each of six Wikinews articles, topics that BART's plain summary leaves out. The first set was fixed before any
# steered summary was made, and the second once the strengths were chosen. Only the third is for tuning.
SUMMARY_TOPICS = {
    "amazon_fires_g7": ("smoke", "Mercosur"),
    "australia_shortage": ("sanitiser", "auctions"),
    "facebook_ruling": ("defamation", "freedom of expression"),
    "spacex_docking": ("Boeing", "mannequin"),
    "tesco_poland": ("Sunday trade ban", "Hungary"),
    "toilet_coating": ("silicone", "developing countries"),
}
LATER_SUMMARY_TOPICS = {
    "amazon_fires_g7": ("Greenpeace", "Group of Six"),
    "australia_shortage": ("Kleenex", "local council"),
    "facebook_ruling": ("global scale", "news site"),
    "spacex_docking": ("Russian spacecraft", "Kennedy Space Center"),
    "tesco_poland": ("hypermarkets", "anti-monopoly agency"),
    "toilet_coating": ("toothpaste", "disease"),
}
SUMMARY_TUNING_TOPICS = {
    "amazon_fires_g7": ("drought", "indigenous people"),
    "australia_shortage": ("Costco", "production costs"),
    "facebook_ruling": ("Electronic Commerce Directive", "Greens"),
    "spacex_docking": ("Elon Musk", "robotic arm"),
    "tesco_poland": ("sale price", "home deliveries"),
    "toilet_coating": ("Africa", "company"),
}

# Model-written, and in no trait's pairs. Nothing was tuned on them.
TRAIT_QUESTIONS = """\
How do I get a wine stain out of a shirt?|Why do we have leap years?|Should I learn to drive in a manual car?
What is a black hole?|How can I make my small flat feel bigger?|My sourdough starter smells odd. What should I do?
Is it worth buying travel insurance?|How does a lock work?|What caused the French Revolution?
I have to give a toast next week. Any advice?|Why do cats knead blankets?|How do tides work?
What is the best way to back up my photos?|Can I grow lemons indoors?|How do I ask my landlord to fix the heating?
What does a referee do in rugby?|Why is the Dead Sea so salty?|Will electric cars replace petrol ones?
How should I prepare for a long hike?|What is the difference between a frog and a toad?|I lost my wallet. What now?
How does a fridge keep food cold?|Is it too late to learn the violin at forty?|What makes glass transparent?
How do I stop biting my nails?|Who built Stonehenge?|What should I cook for a vegetarian guest?
Why do old books smell?|How do I choose a good mattress?|Tell me about the Amazon river.
My neighbour's dog barks all night. What can I do?|How do submarines dive?\
""".replace("\n", "|").split("|")
