"""Operations on all the crossbars of a model, by path. Each framework gives and takes those."""
